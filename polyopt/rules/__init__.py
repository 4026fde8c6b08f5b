"""The library of scalar rewrite rules, and the catalog of all simplifier rules."""
