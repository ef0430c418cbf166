"""One module per file format. `registry` chooses among them."""
