"""Every use of Orbax's private API. Importing these modules imports Orbax."""
