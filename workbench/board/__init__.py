"""`workbench board`: the runs of a folder in a browser, with no notebook."""
