"""PyTorch Lightning's progress bars, which count the batches of one epoch and name no target."""

from orchestrator.trainer_logs.fields import with_nan_from_validation
from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.reports import NUMBER, Report, numbers

EPOCH = "Epoch "
_COUNT = r"(?P<n>\d{1,12})(?:/(?:(?P<total>\d{1,12})|\?|-+)|it)"
_TQDM = rf"Epoch (?P<epoch>\d{{1,6}}):[: ]*(?:\d+%)?(?:\|[^|]*\|)? *{_COUNT} \[(?P<fields>[^\]]*)"
_RICH = rf"Epoch (?P<epoch>\d{{1,6}})(?:/-?\d+)? +[━╸╺ -]*{_COUNT} +\d+:\d\d:\d\d(?P<fields>.*)"
_FIELD = rf"([\w/]+)(?:=|: +)({NUMBER})"
_WRAPPED = " " * 20  # Rich wraps the figures inside the bar's last column.
_OWN_FIELDS = ("v_num=", "v_num:", "train_loss")

# The names under which modules log their losses, the best first.
_LOSSES = {
    "train_loss": (
        *("train_loss_step", "train/loss_step", "reduced_train_loss", "train_loss", "train/loss"),
        *("training_loss", "loss_step", "loss", "train_loss_epoch", "train/loss_epoch"),
    ),
    "val_loss": (
        *("val_loss_epoch", "val/loss_epoch", "val_loss", "val/loss", "valid_loss", "valid/loss"),
        *("validation_loss", "eval_loss"),
    ),
}


class EpochBar:
    """Follows the bar from epoch to epoch. Its step is the number of batches trained on."""

    def __init__(self) -> None:
        self.wrapping = ""  # The text so far of a Rich bar, which the next line may continue.
        self._epoch = self._epoch_length = self._batches_before = 0
        self._loss: float | None = None
        self._loss_step = 0

    def read(self, text: str, is_lightning: bool) -> Report | None:
        """`is_lightning` says that the log has shown Lightning, so any such bar is its own."""
        if self.wrapping and text.startswith(_WRAPPED):
            text = f"{self.wrapping} {text.strip()}"
        match = regex(_TQDM).search(text) or regex(_RICH).search(text)
        self.wrapping = text if match and match.re is regex(_RICH) else ""
        if not match or not (is_lightning or any(own in text for own in _OWN_FIELDS)):
            return None
        if not (batches := int(match["n"])):  # A reset bar still has the last epoch's label.
            return None
        step = self._step(int(match["epoch"]), batches, int(match["total"] or 0))
        fields = dict(regex(_FIELD).findall(match["fields"]))
        texts = {
            k: next((fields[n] for n in names if n in fields), "") for k, names in _LOSSES.items()
        }
        figures = with_nan_from_validation(numbers(texts))
        # Each batch is drawn twice, first with the loss of the batch before it.
        if figures.get("train_loss") == self._loss and step <= self._loss_step + 1:
            figures.pop("train_loss", None)
        else:
            self._loss, self._loss_step = figures.get("train_loss"), step
        return Report(figures | {"step": step}, repeats_val=True)

    def _step(self, epoch: int, batches: int, total: int) -> int:
        # Under max_steps the last epoch's total is short, so the longest epoch is the measure.
        if epoch != self._epoch:
            self._epoch, self._batches_before = epoch, epoch * max(self._epoch_length, total)
        self._epoch_length = max(self._epoch_length, total, batches)
        return self._batches_before + batches
