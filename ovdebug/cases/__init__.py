"""Cases: what a script built and asked, and what came out."""

from ovdebug import telemetry

telemetry.opt_out()
