"""The layouts of the checkpoints that are found without `[branch] checkpoint`."""

from orchestrator.frameworks.huggingface import checkpoints as huggingface
from orchestrator.frameworks.megatron import checkpoints as megatron
from orchestrator.frameworks.reference import checkpoints as reference
from orchestrator.store.checkpoint_layouts import Layouts

LAYOUTS = Layouts(megatron.LAYOUT, huggingface.LAYOUT, reference.LAYOUT)
