"""`python -m ovdebug`."""

from ovdebug.cli import main

main()
