"""Reading other tools' pickles as data. Nothing that a file names is imported or called."""
