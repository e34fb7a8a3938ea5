"""The `catto` commands: flags in, one call, result out."""
