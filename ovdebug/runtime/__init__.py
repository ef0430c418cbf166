"""The OpenVINO producers of events: watch, the stepper, plain models and GenAI's pipelines."""

from ovdebug import telemetry

telemetry.opt_out()
