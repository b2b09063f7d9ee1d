"""Reading untrusted pickles as data. Nothing that a file names is ever imported or called."""
