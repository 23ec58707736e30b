"""What `overspill serve` was asked to do."""

import dataclasses
import functools
import ipaddress
import re
import socket
from typing import Any

from ..._native import Error
from ..settings import ModelSettings

KEY_VARIABLE = "OVERSPILL_API_KEY"


@dataclasses.dataclass(frozen=True)
class ServeSettings(ModelSettings):
    host: str
    port: int
    api_key: str | None = dataclasses.field(repr=False)

    def check(self) -> None:
        super().check()
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise Error("the API key must be ASCII with no spaces, and cannot be empty")
        _, (address, *_) = self.address
        if self.api_key is None and not is_loopback(address):
            raise Error(
                f"other machines can reach {self.host}, so it needs a key. Give one with "
                f"--api-key, or in {KEY_VARIABLE}."
            )

    @functools.cached_property
    def address(self) -> tuple[socket.AddressFamily, Any]:
        """Looked up once, so that what is checked is what is bound. IPv4 comes first."""
        try:
            found = socket.getaddrinfo(self.host.strip("[]"), self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise Error(f'--host is "{self.host}", which is not an address: {error}') from None
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return family, address


def is_loopback(address: str) -> bool:
    """False for any name."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
