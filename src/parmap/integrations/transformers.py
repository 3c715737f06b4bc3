"""`Trainer` and `Seq2SeqTrainer` that save a stream's position in each checkpoint, and seek to it on a resume.

They take the arguments of the classes in `transformers`, and with any other kind of dataset they are those classes.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import broadcast_object_list
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from parmap.alerts import warn
from parmap.stream import IterableDataset
from parmap.stream.runtime.splitting import deal
from parmap.stream.runtime.state import drawn_seeds, with_seeds
from parmap.stream.steps.collate import COLUMN, collated
from parmap.table.formatting import Format

__all__ = ["Seq2SeqTrainer", "Trainer"]

_VERSION = 1
_RANK_SEEDS = 1 << 20


class _Batches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """One rank's collated batches. Nothing reads ahead of it, so the stream is at the last batch that was used."""

    def __init__(self, stream: IterableDataset, per_step: int) -> None:
        self.stream = stream
        self._per_step = per_step
        self.used = 0
        self.is_epoch_over = False
        self.to_replay = 0
        self._used_before = 0

    def __iter__(self) -> Iterator[Any]:
        self.used, self._used_before, self.is_epoch_over = self._used_before, 0, False
        to_replay, self.to_replay = self.to_replay, 0
        for row in self.stream:
            self.used += 1
            if self.used > to_replay:
                yield row[COLUMN]

    def save(self, path: Path) -> None:
        state = self.stream.state_dict()
        is_over = self.is_epoch_over and state["finished"]
        path.parent.mkdir(parents=True, exist_ok=True)
        # In steps, which mean the same to the training loop if the resumed run accumulates another number of batches.
        steps = -(-self.used // self._per_step)
        path.write_text(json.dumps({"version": _VERSION, "steps": steps, "epoch_over": is_over, "stream": state}))

    def load(self, path: Path) -> tuple[int, int]:
        """Seek, and return the epoch to go on with and how many of its batches are used."""
        saved = json.loads(path.read_text())
        if saved.get("version") != _VERSION:
            raise ValueError(
                f"{path} has format version {saved.get('version')!r}, and this parmap reads version {_VERSION}."
            )
        try:
            self.stream.load_state_dict(saved["stream"])
        except ValueError as error:
            error.add_note(f"The state is from {path}. With ignore_data_skip=True the stream starts afresh instead.")
            raise
        if saved["epoch_over"]:
            return saved["stream"]["epoch"] + 1, 0
        self._used_before = saved["steps"] * self._per_step
        return saved["stream"]["epoch"], self._used_before


class _StreamLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    def set_epoch(self, epoch: int) -> None:
        self.dataset.stream.set_epoch(epoch)


class _EpochWatcher(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, batches: _Batches) -> None:
        self._batches = batches

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._batches.is_epoch_over = True


def _as_it_is(batch: Any) -> Any:
    return batch


def _state_file(checkpoint: str | Path, process_index: int) -> Path:
    return Path(checkpoint, f"stream_state_{process_index}.json")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, which resumes a parmap stream where it was and does not read the earlier steps again.

    `dataloader_num_workers` become the stream's own workers, so their number does not change the batches.

    >>> trainer = Trainer(model, TrainingArguments("out", max_steps=10_000), train_dataset=stream)
    >>> trainer.train(resume_from_checkpoint=True)
    """

    _batches: _Batches | None = None

    def get_train_dataloader(self) -> Any:
        """Return the loader of this rank's batches, as in `next(iter(trainer.get_train_dataloader()))`."""
        if not issubclass(type(self.train_dataset), IterableDataset):
            return super().get_train_dataloader()
        batches = _Batches(self._collated_stream(self.train_dataset), self.args.gradient_accumulation_steps)
        # A callback may ask for a loader of its own while the training loop uses another.
        if self._batches is None:
            self._batches = batches
        # Not through accelerate, which would split among the ranks again and read a batch ahead.
        pins = self.args.dataloader_pin_memory and torch.accelerator.is_available()
        return _StreamLoader(batches, batch_size=None, collate_fn=_as_it_is, pin_memory=pins)

    def _collated_stream(self, stream: IterableDataset) -> IterableDataset:
        args, recipe = self.args, stream._recipe
        if stream._start().position is not None:
            warn(
                "The Trainer does not use the state that was loaded into its stream. Pass resume_from_checkpoint.",
                RuntimeWarning,
            )
        # Processes that hold parts of one model get the same batches.
        group = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        rank, ranks = args.process_index // group, args.world_size // group
        plan = recipe.plan
        if not recipe.is_one_rank:
            if seeds := drawn_seeds(plan):
                plan = with_seeds(plan, broadcast_object_list(seeds))
            plan = deal(plan, ranks, rank, to_nodes=True)
        size = self._train_batch_size
        if self.accelerator.split_batches:
            if size % ranks:
                raise ValueError(f"With split_batches, the batch size ({size}) must be a multiple of {ranks} ranks.")
            size //= ranks
        collator = self._get_collator_with_removed_columns(self.data_collator, description="Training")
        seed = (args.seed if args.data_seed is None else args.data_seed) * _RANK_SEEDS + rank
        plan = collated(plan, recipe.presenter(), collator, size, args.dataloader_drop_last, seed)
        options = recipe.options
        if options.num_proc is None and args.dataloader_num_workers:
            options = replace(options, num_proc=args.dataloader_num_workers)
        return stream._derive(plan, options=options, format=Format())

    def _inner_training_loop(self, *args: Any, **keywords: Any) -> Any:
        self._batches = None
        try:
            return super()._inner_training_loop(*args, **keywords)
        finally:
            self.remove_callback(_EpochWatcher)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        # The stock class cannot know how long a stream's epoch is, and counts all earlier steps into epoch 0.
        start: tuple[int, int] = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        if self._batches is None:
            return start
        self.add_callback(_EpochWatcher(self._batches))
        if checkpoint is None or self.args.ignore_data_skip or not self.state.global_step:
            return start
        # A rank that is new takes the first rank's position. The stream refuses it if the two may differ.
        for path in (_state_file(checkpoint, self.args.process_index), _state_file(checkpoint, 0)):
            if path.exists():
                return self._batches.load(path)
        warn(
            f"{checkpoint} holds no stream position, so its first {start[1]:,} batches are read again and dropped.",
            RuntimeWarning,
        )
        self._batches.to_replay = start[1]
        return start

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the loader for the rest of the epoch, as `trainer.train(resume_from_checkpoint=...)` asks for."""
        return super().get_resumed_dataloader(dataloader, num_batches) if self._batches is None else dataloader

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint which is otherwise complete never lacks it.
        if self._batches is not None:
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            self._batches.save(_state_file(folder, self.args.process_index))
        super()._save_checkpoint(model, trial)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """`transformers.Seq2SeqTrainer`, which resumes a parmap stream as this module's `Trainer` does.

    >>> Seq2SeqTrainer(model, Seq2SeqTrainingArguments("out", max_steps=10_000), train_dataset=stream).train()
    """
