"""Megatron's command line as a table, with its numbers read as Megatron would read them."""

from typing import Any

from orchestrator.plan.faults import RowError

# A message names what the user can change. Any other flag is known by its own name.
_OUR_NAMES = {
    "num-attention-heads": "num_heads",
    "num-query-groups": "kv_heads",
    "tensor-model-parallel-size": "tensor_parallel",
    "pipeline-model-parallel-size": "pipeline_parallel",
    "context-parallel-size": "context_parallel",
    "lr": "learning_rate",
}


def our_name(flag: str) -> str:
    return _OUR_NAMES.get(flag, flag.replace("-", "_"))


class Flags(dict[str, Any]):
    """Values by flag, without its dashes. A flag that is off is absent."""

    def number(self, flag: str) -> float:
        try:
            return float(self[flag])
        except (TypeError, ValueError):
            raise RowError(f"{our_name(flag)} is {self[flag]!r}. Use a number.") from None

    def whole(self, flag: str, default: int = 1, least: int = 1) -> int:
        if flag not in self:
            return default
        number = self.number(flag)
        if not number.is_integer() or number < least:
            raise RowError(
                f"{our_name(flag)} is {self[flag]}. Use a whole number, {least} or more."
            )
        return int(number)

    def words(self, flag: str) -> list[str]:
        value = self.get(flag, [])
        return [str(item) for item in (value if isinstance(value, list) else [value])]

    def has_any(self, *flags: str) -> bool:
        return not self.keys().isdisjoint(flags)

    def said(self, flag: str) -> str:
        """`num_heads 12`."""
        return f"{our_name(flag)} {self.get(flag, 1)}"
