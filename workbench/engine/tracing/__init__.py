"""One pass through the user's code, in which each op is put on its device."""
