"""Arrays as an unknown library would present them."""


class Exporter:
    """Shows just the named protocol attributes of an array."""

    def __init__(self, array, *names, **interface):
        for name in names:
            setattr(self, name, getattr(array, name))
        if interface:
            self.__cuda_array_interface__ = array.__cuda_array_interface__ | interface
        self.array = array


def by_dlpack(array):
    return Exporter(array, "__dlpack__", "__dlpack_device__")
