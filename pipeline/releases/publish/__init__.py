"""`publish`: each downloader's layout says which files and catalogs it wants, and `sending` puts them there."""
