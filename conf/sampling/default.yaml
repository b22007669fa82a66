# Sets nothing: a setting comes from the row, else the command line, else the dataset's protocol, else its default.
