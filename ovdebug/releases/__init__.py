"""Other releases of OpenVINO: installing them, and starting a process under one."""

from ovdebug import telemetry

telemetry.opt_out()
