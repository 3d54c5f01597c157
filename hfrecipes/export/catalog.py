"""The formats by name."""

from hfrecipes.errors import UserError
from hfrecipes.export.base import Format, architecture
from hfrecipes.export.ctranslate2 import CTranslate2
from hfrecipes.export.gguf import Gguf
from hfrecipes.export.onnx import Onnx
from hfrecipes.modeling.spec import ModelSpec

FORMATS: dict[str, Format] = {each.name: each for each in (Gguf(), Onnx(), CTranslate2())}


def choose_format(name: str, size: str | None, spec: ModelSpec) -> tuple[Format, str]:
    """One that can hold the model, and is installed."""
    if name not in FORMATS:
        raise UserError(f"There is no format '{name}'. --to takes {', '.join(FORMATS)}.")
    chosen = FORMATS[name]
    size = (size or chosen.sizes[0]).lower()
    if size not in chosen.sizes:
        raise UserError(f"--to {name} has no size '{size}'. --quantize takes {' or '.join(chosen.sizes[1:])}.")
    if reason := chosen.unfit(spec):
        others = [f"--to {each.name}" for each in FORMATS.values() if not each.unfit(spec)]
        fix = f"Use {' or '.join(others)}." if others else "No format can. Use model/, or `hfrecipes serve`."
        raise UserError(f"{name} cannot hold this {architecture(spec)}: {reason}. {fix}")
    chosen.check_installed()
    return chosen, size
