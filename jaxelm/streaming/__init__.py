"""The state behind `jaxelm.stream`."""
