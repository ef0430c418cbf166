"""The prompt of `ovdebug debug`: pdb for generation."""
