"""Every private torch name that instep relies on, and the one patch helper."""
