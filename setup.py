"""Puts the start-up hook at the top of site-packages. The metadata is in setup.cfg."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartupHook(build_py):
    def run(self):
        super().run()
        installed = self.get_finalized_command("install").install_lib
        folder = installed if self.editable_mode else self.build_lib
        self.copy_file("autotune_model.pth", folder)


setup(cmdclass={"build_py": BuildWithStartupHook})
