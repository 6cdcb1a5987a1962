"""kvikIO's plugin for Nsight Systems, which is left out."""

from zarrdirect.kvikio._errors import absent

nsys_plugin_search_dir = absent("nsys_plugin_search_dir", "zarrdirect has no plugin for Nsight Systems")
