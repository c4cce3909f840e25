"""The version, where the build, the command line and the store can all read it cheaply."""

VERSION = "0.1.0"
