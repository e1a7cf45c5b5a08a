"""The recipes that ``dynfusion run`` knows by name. This file puts them into the wheel."""
