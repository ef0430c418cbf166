"""References from PyTorch. No other package imports torch."""

from ovdebug import telemetry

telemetry.opt_out()
