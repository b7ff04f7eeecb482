"""Every private torch name that instep relies on, reading a tensor's memory, and the one patch helper."""
