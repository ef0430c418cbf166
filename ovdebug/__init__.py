"""A debugger for OpenVINO GenAI.

The public names are listed in __init__.pyi and imported when first used, so `import ovdebug` loads neither openvino
nor torch.
"""

from importlib import import_module

import lazy_loader

from ovdebug import display as _display

__version__ = "0.1.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    globals()[name] = value = _load(name)
    return value


def load_ipython_extension(shell: object) -> None:
    import_module("ovdebug.cli.magic").load(shell)


def unload_ipython_extension(shell: object) -> None:
    import_module("ovdebug.cli.magic").unload()


# Results show themselves without importing what renders them. The two are joined here.
_display.render_with(
    check=lambda result: import_module("ovdebug.report.sweep").check_text(result),
    html=lambda result: import_module("ovdebug.report.html.notebook").fragment(result),
    python=lambda finding: import_module("ovdebug.report.workarounds").python_for(finding),
    text=lambda result: import_module("ovdebug.report.diagnosis").text_of(result),
    words=lambda result: import_module("ovdebug.report.diagnosis").words_of(result),
)
