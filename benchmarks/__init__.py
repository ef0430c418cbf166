"""Measurements whose figures the docs quote. Run them from the top of the checkout."""

from ovdebug import telemetry

telemetry.opt_out()
