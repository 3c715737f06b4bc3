"""One module for each backend, imported when it is first used. `local` serves several."""
