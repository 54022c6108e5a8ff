"""The reader of an attempt's log, which knows the formats and progress bars of every trainer."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.frameworks import (
    composer,
    fairseq,
    lightning,
    lingua,
    maxtext,
    nanogpt,
    nanotron,
    olmo,
    open_lm,
    torchtitan,
)
from orchestrator.frameworks.huggingface import log as huggingface
from orchestrator.frameworks.huggingface.bar import CLEARED_BAR, Redrawings, Trainer, split_bar
from orchestrator.frameworks.lightning import EPOCH, EpochBar
from orchestrator.frameworks.megatron import log as megatron
from orchestrator.model.attempt import Fault, Progress
from orchestrator.model.settings import DivergenceRule
from orchestrator.trainer_logs.formats import Formats
from orchestrator.trainer_logs.lines import BAR, Line
from orchestrator.trainer_logs.progress import OnFigures, OnLoss
from orchestrator.trainer_logs.reader import LineReader
from orchestrator.trainer_logs.reports import read_json

FORMATS: Formats = {
    **megatron.FORMATS,
    **nanotron.FORMATS,
    **torchtitan.FORMATS,
    **huggingface.FORMATS,
    **nanogpt.FORMATS,
    **lightning.FORMATS,
    **fairseq.FORMATS,
    **olmo.FORMATS,
    **composer.FORMATS,
    **maxtext.FORMATS,
    **lingua.FORMATS,
    **open_lm.FORMATS,
}

_CURVE = {"step", "train_loss", "val_loss"}


class LogReader(LineReader):
    """Adds the two trainers whose step is only in a bar: Hugging Face's Trainer and Lightning.

    `on_redrawn` gets the Trainer's figures once more, for use if `redrawn_exactly` holds.
    """

    _TRIGGERS = (*LineReader._TRIGGERS, BAR, CLEARED_BAR, EPOCH)

    def __init__(
        self,
        patterns: Sequence[str] = (),
        earlier: Progress | None = None,
        on_loss: OnLoss | None = None,
        divergence: DivergenceRule = "rise",
        on_redrawn: OnFigures | None = None,
        on_figures: OnFigures | None = None,
    ) -> None:
        super().__init__(FORMATS, patterns, earlier, on_loss, divergence, on_figures)
        self._earlier_target = earlier.total_steps if earlier else None
        self._epoch_bar = EpochBar(reads_all=self.reads_all)
        self._trainer = Trainer(reads_all=self.reads_all)
        self._redrawings = Redrawings(on_redrawn, reads_all=self.reads_all)
        self._closed = False

    @property
    def progress(self) -> Progress:
        progress = super().progress
        if (validation := self._redrawings.last_validation) and self.redrawn_exactly:
            step, loss = validation
            if loss == progress.val_loss and step > (progress.val_step or 0):
                progress = replace(progress, val_step=step)
        if progress.step is not None or progress.total_steps:
            return progress
        unsettled = not self._closed or bool(self.fault)
        bar = self._trainer.unconfirmed_progress(unsettled, self._earlier_target)
        if bar is None:
            return progress
        return replace(
            progress,
            first_step=bar.first_step,
            first_gaps=bar.first_gaps,
            step=bar.step,
            total_steps=bar.total_steps,
        )

    @property
    def redrawn_exactly(self) -> bool:
        """Whether the steps come from the Trainer's bar, which was redrawn for each line."""
        has_other_source = self._by_lines or self._by_patterns & _CURVE
        return self._redrawings.is_exact and not has_other_source

    def close(self) -> None:
        super().close()
        self._add_from_bar(self._trainer.flush())
        self._closed = True

    def exited_cleanly(self) -> None:
        """Notes that the script exited 0 unasked, the only sign that some trainers ended."""
        if not self._faults.fault:
            self._tracker.exited_cleanly(
                has_trained=self._epoch_bar.was_drawn,
                has_ended=self._trainer.ran_out_of_epochs,
            )

    def _wants_every_line(self) -> bool:
        is_cut = self._epoch_bar.wrapping or (self._redrawings.cut and not self._by_lines)
        return self._faults.in_traceback or bool(is_cut)

    def _read_bars(self, line: Line) -> Line:
        if not self._by_lines:
            self._redrawings.read(line)
        if EPOCH in line.text or self._epoch_bar.wrapping:
            self._read_epoch_bar(line.text)
        if BAR in line.text:
            line = self._read_tqdm_bar(line)
        if "{'" in (text := line.text) and text[-1] == "}" and not read_json(text):
            self._add_from_bar(self._trainer.log(text[text.index("{'") :]))
        return line

    def _read_epoch_bar(self, text: str) -> None:
        report = self._epoch_bar.read(text, "lightning" in self._format_reader.seen)
        if report and "step" not in self._by_lines:
            self._add_from_bar([report])

    def _read_tqdm_bar(self, line: Line) -> Line:
        self._epoch_bar.note_other_bar(line.text)
        drawing, rest = split_bar(line)
        if not rest.text and "=" in line.text and (report := self._format_reader.read(line.text)):
            self._add_from_bar([report])  # The figures stand inside the bar, as Composer's do.
        if drawing:
            is_trainer = "transformers" in self._format_reader.seen
            announced = self._tracker.total_steps if is_trainer else None
            self._add_from_bar(self._trainer.draw(drawing, announced))
        return rest


class ErrorReader(LogReader):
    """For a stage, whose bars and losses are no training: only its errors count."""

    @property
    def progress(self) -> Progress:
        return Progress()

    @property
    def fault(self) -> Fault | None:
        return self._faults.fault
