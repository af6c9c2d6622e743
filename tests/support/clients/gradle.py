"""Gradle, whose remote cache comes from an init script in GRADLE_USER_HOME."""

from tests.support.clients.base import Client
from tests.support.clients.install import java_home, program

# The local cache is kept out of GRADLE_USER_HOME, which a test may give to several builds.
SETTINGS = """rootProject.name = "app"
buildCache { local { directory = new File(rootDir, ".local-cache") } }
"""
BUILD = """def (source, product, marker) = ["salt", "out/salt", "../worked"].collect { file(it) }
tasks.register("copy") {
    inputs.file(source).withPathSensitivity(PathSensitivity.NONE)
    outputs.file(product)
    outputs.cacheIf { true }
    doLast {
        marker.text = ""
        product.text = source.text
    }
}
"""
# It ends before an optimizing compiler could pay for itself.
SHORT_LIVED_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


class Gradle(Client):
    def files(self):
        properties = f"org.gradle.jvmargs={SHORT_LIVED_JVM}\n"
        return {"settings.gradle": SETTINGS, "build.gradle": BUILD, "gradle.properties": properties, "salt": self.salt}

    def variables(self, temporary):
        # Java takes its idea of home from the password file, not from HOME.
        home = {"GRADLE_USER_HOME": self.home / ".gradle"}
        return home | {"JAVA_HOME": java_home("gradle"), "JAVA_OPTS": SHORT_LIVED_JVM}

    def command(self):
        return [program("gradle"), "--no-daemon", "--console=plain", "copy"]
