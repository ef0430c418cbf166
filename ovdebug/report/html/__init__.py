"""Results as HTML: a page that stands alone, and fragments for notebooks."""
