"""`dunscaith doctor`: checks of a site and a record root."""
