"""From a device's wrong outputs to the few ops and the kernel at fault, and to an edit that cures them."""
