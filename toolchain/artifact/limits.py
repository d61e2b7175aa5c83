"""The limits beyond which a reader refuses a file, so that none can make it slow or run it out of memory."""

DIRECTORY_BYTES = 8 << 20  # the zip's table of contents
MANIFEST_BYTES = 32 << 20  # manifest.json and checksums.json, each
MEMBER_BYTES = 1 << 30  # any other member that is read whole. The weights and the example inputs have no limit.
NESTING = 32  # containers inside one another, in the model's arguments or results
