"""Trainers, and a mixin for others, that save a stream's position in each checkpoint, and seek to it on a resume.

They take the arguments of the classes that they extend, and with any other kind of dataset they are those classes.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import broadcast_object_list
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from parmap.alerts import warn
from parmap.stream import IterableDataset
from parmap.stream.runtime.splitting import stride_shard
from parmap.stream.runtime.stage import applied
from parmap.stream.runtime.state import drawn_seeds, with_seeds
from parmap.stream.steps.collate import COLUMN, collation
from parmap.table.formatting import Format

__all__ = ["Seq2SeqTrainer", "StreamResumeMixin", "Trainer"]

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
        """Seek, and return the epoch to go on with and how many of its steps are done."""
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
        return saved["stream"]["epoch"], saved["steps"]


class _StreamLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    def set_epoch(self, epoch: int) -> None:
        self.dataset.stream.set_epoch(epoch)


class _EpochWatcher(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, at_end: Callable[[], None]) -> None:
        self._at_end = at_end

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._at_end()


class _StepsPerEpoch(int):
    """Tells the training loop where to go on.

    The loop finds the epoch, and the step in it, by dividing the steps done by this number. For a stream that is
    `max_steps`, so all steps would count into epoch 0. Before version 5.3 no method could be overridden instead.
    """

    epoch: int
    steps: int

    def __rfloordiv__(self, steps_done: int) -> int:
        return self.epoch

    def __rmod__(self, steps_done: int) -> int:
        return self.steps


def _check_version() -> None:
    major, minor = map(int, transformers.__version__.split(".")[:2])
    if not (4, 57) <= (major, minor) < (6, 0):
        raise ImportError(
            f"parmap's Trainer resumes a stream rightly with transformers 4.57 and 5, but {transformers.__version__} "
            "is installed. Run: pip install 'transformers>=4.57,<6'. Or use transformers.Trainer, which reads the "
            "earlier steps again on a resume."
        )


def _as_it_is(batch: Any) -> Any:
    return batch


def _state_file(checkpoint: str | Path, process_index: int) -> Path:
    return Path(checkpoint, f"stream_state_{process_index}.json")


class StreamResumeMixin(transformers.Trainer):  # type: ignore[misc]
    """Makes a subclass of `transformers.Trainer` resume a parmap stream where it was, without reading it again.

    `dataloader_num_workers` become the stream's own workers, so their number does not change the batches.

    >>> class SFTTrainer(StreamResumeMixin, trl.SFTTrainer): ...
    >>> SFTTrainer(model, trl.SFTConfig("out", max_steps=10_000), train_dataset=stream).train()
    """

    _loader: _StreamLoader | None = None
    _checkpoint: str | None = None
    _rest_of_epoch: Iterator[Any] | None = None

    def get_train_dataloader(self) -> Any:
        """Return the loader of this rank's batches, as in `next(iter(trainer.get_train_dataloader()))`."""
        if not issubclass(type(self.train_dataset), IterableDataset):
            return super().get_train_dataloader()
        bases = type(self).__mro__
        between = bases[bases.index(StreamResumeMixin) + 1 : bases.index(transformers.Trainer)]
        if other := next((cls for cls in between if "get_train_dataloader" in vars(cls)), None):
            # Its loader may repeat or group the rows, as that of TRL's GRPO does, and ours would not.
            warn(f"{other.__name__} has its own loader, so a resume reads the earlier steps again.", RuntimeWarning)
            return super().get_train_dataloader()
        _check_version()
        batches = _Batches(self._collated_stream(self.train_dataset), self.args.gradient_accumulation_steps)
        # Not through accelerate, which would split among the ranks again and read a batch ahead.
        pins = self.args.dataloader_pin_memory and torch.accelerator.is_available()
        loader = _StreamLoader(batches, batch_size=None, collate_fn=_as_it_is, pin_memory=pins)
        # A callback may ask for a loader of its own while the training loop uses another.
        if self._loader is None:
            self._loader = loader
        return loader

    def _collated_stream(self, stream: IterableDataset) -> IterableDataset:
        args, recipe = self.args, stream._recipe
        if stream._start().position is not None:
            warn(
                "The Trainer does not use the state that was loaded into its stream. Pass resume_from_checkpoint.",
                RuntimeWarning,
            )
        # Processes that hold parts of one model get the same batches.
        layout = getattr(self.accelerator, "parallelism_config", None)
        group = self.get_tp_size() * getattr(layout, "cp_size", 1) * getattr(layout, "sp_size", 1)
        rank, ranks = args.process_index // group, args.world_size // group
        plan = recipe.plan
        if not recipe.is_one_rank:
            if seeds := drawn_seeds(plan):
                plan = with_seeds(plan, broadcast_object_list(seeds))
            plan = stride_shard(plan, ranks, rank, to_nodes=True)
        size = self._train_batch_size
        if self.accelerator.split_batches:
            if size % ranks:
                raise ValueError(f"With split_batches, the batch size ({size}) must be a multiple of {ranks} ranks.")
            size //= ranks
        collator = self._get_collator_with_removed_columns(self.data_collator, description="Training")
        seed = (args.seed if args.data_seed is None else args.data_seed) * _RANK_SEEDS + rank
        plan = applied(plan, collation(recipe.presenter(), collator, size, args.dataloader_drop_last, seed))
        options = recipe.options
        if options.num_proc is None and args.dataloader_num_workers:
            options = replace(options, num_proc=args.dataloader_num_workers)
        return stream._derive(plan, options=options, format=Format())

    def _inner_training_loop(self, *args: Any, **keywords: Any) -> Any:
        self._loader, self._rest_of_epoch = None, None
        self._checkpoint = keywords.get("resume_from_checkpoint")
        try:
            return super()._inner_training_loop(*args, **keywords)
        finally:
            self.remove_callback(_EpochWatcher)

    def set_initial_training_values(self, *args: Any, **keywords: Any) -> Any:
        """Count the run's steps as transformers does, and on a resume seek to the stream's saved position."""
        epochs, steps_per_epoch, *others = super().set_initial_training_values(*args, **keywords)
        if self._loader is not None:
            self.add_callback(_EpochWatcher(self._end_epoch))
            if (start := self._seek(self._loader.dataset)) is not None:
                steps_per_epoch = _StepsPerEpoch(steps_per_epoch)
                steps_per_epoch.epoch, steps_per_epoch.steps = start
                if steps_per_epoch.steps:
                    self._rest_of_epoch = chain.from_iterable([self._loader])
        return epochs, steps_per_epoch, *others

    def _seek(self, batches: _Batches) -> tuple[int, int] | None:
        """Return the epoch to go on with and how many of its steps are done, or None to start afresh."""
        checkpoint = self._checkpoint
        if checkpoint is None or self.args.ignore_data_skip or not Path(checkpoint, TRAINER_STATE_NAME).is_file():
            return None
        if not (steps := transformers.TrainerState.load_from_json(Path(checkpoint, TRAINER_STATE_NAME)).global_step):
            return None
        # A rank that is new takes the first rank's position. The stream refuses it if the two may differ.
        for path in (_state_file(checkpoint, self.args.process_index), _state_file(checkpoint, 0)):
            if path.exists():
                return batches.load(path)
        batches.to_replay = steps * self.args.gradient_accumulation_steps
        warn(
            f"{checkpoint} holds no stream position, so its first {batches.to_replay:,} batches are read again and "
            "dropped.",
            RuntimeWarning,
        )
        return 0, steps

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **keywords: Any) -> Any:
        """Return the batches of one step. In a resumed epoch they come from where the stream was saved."""
        if self._rest_of_epoch is None:
            return super().get_batch_samples(epoch_iterator, *args, **keywords)
        # Before version 5.25 the loop's own iterator drops the earlier batches, though the stream is past them.
        samples = super().get_batch_samples(self._rest_of_epoch, *args, **keywords)
        if self._checkpoint is not None:
            # Starting a loader draws a number. Before version 5.3 the loop puts that right only if a batch follows.
            self._load_rng_state(self._checkpoint)
            self._checkpoint = None
        return samples

    def _end_epoch(self) -> None:
        assert self._loader is not None
        self._loader.dataset.is_epoch_over, self._rest_of_epoch = True, None

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the loader for the rest of the epoch, as `trainer.train(resume_from_checkpoint=...)` asks for."""
        return super().get_resumed_dataloader(dataloader, num_batches) if self._loader is None else dataloader

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint which is otherwise complete never lacks it.
        if self._loader is not None:
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            self._loader.dataset.save(_state_file(folder, self.args.process_index))
        super()._save_checkpoint(model, trial)


class Trainer(StreamResumeMixin):
    """`transformers.Trainer`, which resumes a parmap stream where it was and does not read the earlier steps again.

    >>> trainer = Trainer(model, TrainingArguments("out", max_steps=10_000), train_dataset=stream)
    >>> trainer.train(resume_from_checkpoint=True)
    """


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """`transformers.Seq2SeqTrainer`, which resumes a parmap stream as this module's `Trainer` does.

    >>> Seq2SeqTrainer(model, Seq2SeqTrainingArguments("out", max_steps=10_000), train_dataset=stream).train()
    """
