"""The producers of events: watch, the stepper, plain models, GenAI's pipelines and PyTorch."""

from ovdebug import telemetry

telemetry.opt_out()
