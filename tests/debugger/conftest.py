import pytest

from ovdebug.debugger import timeline
from ovdebug.debugger.commands import Commands
from ovdebug.debugger.references import StepReference
from ovdebug.models.exports import find_export
from ovdebug.runners.devices import FULL_PRECISION
from tests.debugger.oracle import PROMPT
from tests.models import tiny


@pytest.fixture
def debugger(capsys):
    def start(variant="fp32", reference=None, limit=8, **settings):
        export = find_export(tiny("llama", variant))
        line = timeline.Timeline(export, "CPU", FULL_PRECISION | settings, {"prompt": PROMPT, "chat_template": False})
        commands = Commands(line, StepReference(str(reference or tiny()), None, None), limit)

        def run(*lines):
            for one in lines:
                commands.run(one)
            return capsys.readouterr().out

        return run, commands.stepper

    return start
