"""The module paths of an IR, its weights, and inserting taps and cuts."""

from ovdebug import telemetry

telemetry.opt_out()
