"""A debugger for OpenVINO GenAI.

The public names are listed in __init__.pyi and imported when first used, so `import ovdebug` loads neither openvino
nor torch.
"""

from importlib import import_module as _import_module

import lazy_loader as _lazy_loader

from ovdebug import display as _display

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_display.render_with(lambda result: _import_module("ovdebug.report.html.notebook").fragment(result))
