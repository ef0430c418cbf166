"""What a name stands for: an export on disk, a Hugging Face id, a GGUF file or a reference."""

from ovdebug import telemetry

telemetry.opt_out()
