"""Experiments as plain data, and the worker process that runs them."""

from ovdebug import telemetry

telemetry.opt_out()
