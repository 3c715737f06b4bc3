"""Makes chunks of the results that other entries hold for some of a job's rows, without copying them.

The stored streams of all lenders are *pieces*. Laid end to end, their rows are numbered by *slots*, and each row of the
job gets the slot of its result. Pieces that are stored alike then become one chunk, however many entries they are from.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from parmap.cache.assembly import BlobReader
from parmap.cache.entry import Entry
from parmap.cache.records import Blob, Borrowed, Commit, Places, StoredChunk
from parmap.cache.row_index import blocks, filled, where
from parmap.cache.segments import Segment
from parmap.table.arrow.arrays import numpy_to_arrow
from parmap.table.arrow.location import Location
from parmap.table.convert.subsets import Hidden, hidden_types, moved_to, stats_of_part
from parmap.table.storage.stores import Positions, Rows, as_positions
from parmap.table.table import Table

MISSING, REJECTED = -1, -2
"""In place of a slot: the row has no result yet, or a filter has dropped it."""

# Small shares of all but so many lenders are copied, or each rerun would leave the next one more files to open.
_MOST_LENDERS, _SMALL_BYTES = 8, 1 << 22


@dataclass(eq=False)
class _Lent:
    """A lender's chunk."""

    chunk: StoredChunk
    hidden: dict[str, Hidden] | None
    """None if the chunk's types are known only for all its rows together."""

    @classmethod
    def of(cls, chunk: StoredChunk) -> "_Lent":
        hidden = {name: it for name, stats in chunk.type_stats.items() if (it := hidden_types(stats)) is not None}
        return cls(chunk, hidden if len(hidden) == len(chunk.type_stats) else None)

    def kind(self) -> Hashable:
        """Return what chunks have in common that can be joined."""
        if self.hidden is None:
            return self
        forms = [
            (name, it.form_keys, repr(it.declared), self.hidden[name]) for name, it in self.chunk.type_stats.items()
        ]
        return self.chunk.returned, self.chunk.dropped, *forms


@dataclass
class _LentPiece:
    lent: _Lent
    blob: Blob | None
    """None where a chunk has no new column. All its rows then share one slot."""
    length: int


class Borrower:
    def __init__(self, rows: int) -> None:
        self.slots = filled(rows, MISSING)
        self._pieces: list[_LentPiece] = []
        self._starts = [0]

    def slots_in(self, lender: Entry, commits: list[Commit], rows: int) -> Positions:
        """Take note of a lender's pieces, and return the slot for each row of its input."""
        slots, reader = filled(rows, MISSING), BlobReader(lender.id, lender.path)
        for commit in commits:
            called = range(0) if commit.called is None else reader.places(commit.called)
            for block in blocks(len(called)):
                slots[as_positions(called[block])] = REJECTED
            for chunk in (chunk for chunk in commit.outputs if chunk.count):
                lent, first, given = _Lent.of(chunk), self._starts[-1], reader.rows(chunk)
                borrowed = chunk.borrowed or Borrowed(chunk.blobs[:1], [chunk.count], range(chunk.count))
                pieces = [
                    _LentPiece(lent, lender.share(it), n)
                    for it, n in zip(borrowed.blobs, borrowed.counts, strict=False)
                ]
                for piece in pieces or [_LentPiece(lent, None, 1)]:
                    self._pieces.append(piece)
                    self._starts.append(self._starts[-1] + piece.length)
                picks = reader.places(borrowed.picks)
                for block in blocks(chunk.count):
                    slots[as_positions(given[block])] = first + (as_positions(picks[block]) if pieces else 0)
        return slots

    def give_back_divided(self) -> int:
        """Forget the rows of chunks that can be had only whole and are not. Return how many those are."""
        taken: Counter[_Lent] = Counter()
        for piece, count in zip(self._pieces, self._usage()[0], strict=True):
            taken[piece.lent] += count
        divided = {lent for lent, count in taken.items() if lent.hidden is None and 0 < count < lent.chunk.count}
        is_divided = np.array([piece.lent in divided for piece in self._pieces])
        for rows, pieces in self._known() if divided else ():
            self.slots[rows[is_divided[pieces]]] = MISSING
        return sum(taken[lent] for lent in divided)

    def chunks(self, reader: BlobReader, segment: Segment) -> list[StoredChunk]:
        """Return the chunks for all rows that have a slot. `segment` gets what says where their values lie."""
        counts, firsts = self._usage()
        # In the order of their use, so that rows which have kept their order need no list of picks.
        used = sorted((number for number, count in enumerate(counts) if count), key=firsts.__getitem__)
        is_copied = self._copied(counts)
        groups: dict[Hashable, list[int]] = {}
        kinds = {lent: lent.kind() for lent in {self._pieces[number].lent for number in used}}
        for number in used:
            groups.setdefault((kinds[self._pieces[number].lent], is_copied(number)), []).append(number)
        chunks = []
        for numbers, (rows, picks) in zip(groups.values(), self._sorted(list(groups.values()), counts), strict=True):
            pieces = [self._pieces[number] for number in numbers]
            chunks.append(_chunk(pieces, rows, picks, reader, segment, copies=is_copied(numbers[0])))
        return chunks

    def _known(self) -> Iterator[tuple[Positions, Positions]]:
        """Yield the rows that have a slot, in rising order, with the number of each one's piece."""
        starts = np.array(self._starts)
        for block in blocks(len(self.slots)):
            rows = np.flatnonzero(self.slots[block] >= 0) + block.start
            yield rows, starts.searchsorted(self.slots[rows], side="right") - 1

    def _usage(self) -> tuple[list[int], list[int]]:
        """Return for each piece how many rows use it, and the first of those."""
        counts, firsts = np.zeros(len(self._pieces), np.int64), np.full(len(self._pieces), len(self.slots), np.int64)
        for rows, pieces in self._known():
            counts += np.bincount(pieces, minlength=len(counts))
            np.minimum.at(firsts, pieces, rows)
        return counts.tolist(), firsts.tolist()

    def _copied(self, counts: list[int]) -> Callable[[int], bool]:
        """Return the test for the pieces whose rows are copied."""
        owners = [piece.blob.file.rpartition("/")[0] if piece.blob else "" for piece in self._pieces]
        sizes: Counter[str] = Counter()
        for owner, piece, count in zip(owners, self._pieces, counts, strict=True):
            sizes[owner] += piece.blob.length * count // piece.length if piece.blob else 0
        small = {owner for owner, size in sizes.most_common()[_MOST_LENDERS:] if owner and size < _SMALL_BYTES}
        # Two parts of a chunk that cannot be divided would each get the stats of the whole.
        return lambda number: owners[number] in small and self._pieces[number].lent.hidden is not None

    def _sorted(self, groups: list[list[int]], counts: list[int]) -> Iterator[tuple[Positions, Positions]]:
        """Yield the rows of each group of pieces, and where in those pieces their results are."""
        group_of, shifts = np.zeros((2, len(self._pieces)), np.int64)
        for group, numbers in enumerate(groups):
            starts = np.cumsum([0, *(self._pieces[number].length for number in numbers[:-1])])
            group_of[numbers], shifts[numbers] = group, starts - [self._starts[number] for number in numbers]
        edges = np.cumsum([0, *(sum(counts[number] for number in numbers) for numbers in groups)])
        all_rows, all_picks, ends = filled(int(edges[-1]), 0), filled(int(edges[-1]), 0), edges[:-1].copy()
        for rows, pieces in self._known():
            order = group_of[pieces].argsort(kind="stable")
            owners, sizes = group_of[pieces][order], np.bincount(group_of[pieces], minlength=len(groups))
            places = np.arange(len(order)) + (ends - sizes.cumsum() + sizes)[owners]
            all_rows[places], all_picks[places] = rows[order], (self.slots[rows] + shifts[pieces])[order]
            ends += sizes
        return ((all_rows[start:stop], all_picks[start:stop]) for start, stop in zip(edges, ends, strict=False))


def _chunk(
    pieces: list[_LentPiece], rows: Positions, picks: Positions, reader: BlobReader, segment: Segment, *, copies: bool
) -> StoredChunk:
    like, hidden, start, stop = pieces[0].lent.chunk, pieces[0].lent.hidden, int(rows[0]), int(rows[-1]) + 1
    places = stored_places(rows, segment)
    chunk = StoredChunk(start, stop, len(rows), like.returned, like.dropped, {})
    chunk.rows = places if isinstance(places, Blob) else None
    if not like.type_stats:
        return chunk
    blobs, counts = [piece.blob for piece in pieces if piece.blob], [piece.length for piece in pieces]
    values = reader.picked(blobs, counts, picks)
    for name, stats in like.type_stats.items():
        if hidden is None:
            chunk.type_stats[name] = replace(stats, node=moved_to(stats.node, start))
        else:
            chunk.type_stats[name] = stats_of_part(stats, hidden[name], _located(values, name, rows))
    if copies:
        for batch in values.batches():
            segment.write(batch)
        chunk.blobs.append(segment.finish())
    else:
        chunk.borrowed = Borrowed(blobs, counts, stored_places(picks, segment))
    return chunk


def _located(values: Table, name: str, rows: Positions) -> Iterator[tuple[pa.ChunkedArray, Location]]:
    for batch in values.batches(columns=[name]):
        yield batch.column(0), Location(name, rows.item)
        rows = rows[len(batch) :]


def as_run(rows: Positions) -> Rows:
    """Return a range for positions that follow each other."""
    first = int(rows[0]) if len(rows) else 0
    is_run = all((rows[it] == np.arange(first + it.start, first + it.stop)).all() for it in blocks(len(rows)))
    return range(first, first + len(rows)) if is_run else rows


def stored_places(rows: Positions, segment: Segment) -> Places:
    if isinstance(run := as_run(rows), range):
        return run
    # As one array, which its reader can map.
    segment.write(pa.Table.from_arrays([numpy_to_arrow(rows)], ["rows"]))
    return segment.finish()


def stored_order(chunks: list[StoredChunk], reader: BlobReader, segment: Segment) -> tuple[Places, Places]:
    """Return the `order` of a result whose chunks lie between each other, so that a hit need not sort its rows."""
    order, first = filled(max(chunk.stop for chunk in chunks), MISSING), 0
    for chunk in (chunk for chunk in chunks if chunk.count):
        rows = reader.rows(chunk)
        for block in blocks(chunk.count):
            order[as_positions(rows[block])] = np.arange(first + block.start, first + block.stop)
        first += chunk.count
    kept = where(order, lambda places: places != MISSING)
    for block in blocks(len(kept)):
        order[block] = order[kept[block]]
    return stored_places(order[: len(kept)], segment), stored_places(kept, segment)
