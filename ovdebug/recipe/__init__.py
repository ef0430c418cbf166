"""From compression error to a fix: an NNCF recipe for a size budget, built and measured."""

from ovdebug import telemetry

telemetry.opt_out()
