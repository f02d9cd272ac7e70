"""The zip structures that both the writer and the reader use."""

from __future__ import annotations

import struct

MAX_32 = 0xFFFFFFFF  # in a 32-bit field: see the zip64 extra field
MAX_MEMBERS = 1 << 23

LOCAL_MAGIC = b"PK\3\4"
DESCRIPTOR_MAGIC = b"PK\7\x08"  # after a member's data, and followed by its CRC
CENTRAL_MAGIC = b"PK\1\2"
END_MAGIC = b"PK\5\6"
END_64_MAGIC = b"PK\6\6"
LOCATOR_MAGIC = b"PK\6\7"

# magic, flags, method, CRC, stored size, size, name length, extra length
LOCAL = struct.Struct("<4s2xHH4xIIIHH")
# the same, then comment length and the offset of the local header
CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
# magic, records on this disk, records, directory size, directory offset, comment length
END = struct.Struct("<4s4xHHIIH")
# magic, its own size, two versions, records on this disk, records, directory size and offset
END_64 = struct.Struct("<4sQHH8xQQQQ")
# magic, offset of END_64, disks
LOCATOR = struct.Struct("<4s4xQI")
