# shellcheck shell=bash
# Finds Google's emulators. The `gcloud` command is never run: it is slow and may probe for a metadata server.

# launcher datastore|firestore: prints the path of that emulator's start script, or fails.
launcher() {
    local gcloud path
    gcloud=$(command -v gcloud) || return
    path=$(dirname "$(readlink -f "$gcloud")")/../platform/cloud-$1-emulator/cloud_$1_emulator
    [[ -x $path ]] && echo "$path"
}
