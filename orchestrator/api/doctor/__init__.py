"""`sweep doctor`: whether a site will work, found by trying a tiny job."""
