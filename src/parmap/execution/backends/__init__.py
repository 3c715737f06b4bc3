"""One module for each backend, imported when it is first used. `local`, `channel` and `launching` serve several."""
