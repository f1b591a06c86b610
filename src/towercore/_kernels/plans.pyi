from typing import final

@final
class PackInformation: ...
