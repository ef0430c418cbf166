"""A debugger for OpenVINO GenAI.

The public names are listed in __init__.pyi and imported when first used, so `import ovdebug` loads neither openvino
nor torch.
"""

from importlib import import_module

import lazy_loader

__version__ = "0.1.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    globals()[name] = value = _load(name)
    # Results show themselves in notebooks without importing what renders them. The two are joined here.
    import_module("ovdebug.display").render_with(_render)
    return value


def _render(result: object) -> str:
    return import_module("ovdebug.report.html.notebook").fragment(result)
