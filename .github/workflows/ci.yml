# Tests every change, and publishes a signed release for each tag. docs/installing.md lists the variables and secrets.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-cluster]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the upgrade tests build the previous release
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          check-latest: true
      - run: ${{ matrix.command }}

  govulncheck:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          check-latest: true
      - run: go run golang.org/x/vuln/cmd/govulncheck@v1.11.0 ./cmd/...

  dist:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    container: golang:1.26-bookworm # the image's packages come from Debian's sources
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build the release
        env:
          VERSION: ${{ github.ref_name }}
          REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
        run: |
          : "${REPOSITORY:?set the repository variable IMAGE_REPOSITORY}"
          git config --global --add safe.directory "$PWD"
          make dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: [test, govulncheck, dist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write # creates the release
      packages: write # pushes, if the registry is GitHub's
      id-token: write # signs without a key
    env:
      VERSION: ${{ github.ref_name }}
      IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
      CHART_REPOSITORY: ${{ vars.CHART_REPOSITORY }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - uses: sigstore/cosign-installer@v4.0.0
      - name: Log in to the registry
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        # skopeo, helm and cosign all read Docker's credentials.
        run: |
          : "${CHART_REPOSITORY:?set the repository variable CHART_REPOSITORY}"
          docker login --username "$USERNAME" --password-stdin "${IMAGE_REPOSITORY%%/*}" <<<"$PASSWORD"
      - name: Push and sign the image
        run: |
          skopeo copy --all --preserve-digests --digestfile "$RUNNER_TEMP/digest" oci-archive:sluice-image.tar "docker://$IMAGE_REPOSITORY:$VERSION"
          image=$IMAGE_REPOSITORY@$(cat "$RUNNER_TEMP/digest")
          cosign sign --yes --recursive "$image"
          cosign attest --yes --type cyclonedx --predicate sluice.cdx.json "$image"
      - name: Push and sign the chart
        run: |
          helm push "sluice-${VERSION#v}.tgz" "oci://$CHART_REPOSITORY" 2>&1 | tee "$RUNNER_TEMP/pushed"
          cosign sign --yes "$CHART_REPOSITORY/sluice@$(sed -n 's/^Digest: //p' "$RUNNER_TEMP/pushed")"
      - name: Sign the checksums and create the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cosign sign-blob --yes --bundle SHA256SUMS.sigstore.json SHA256SUMS
          options=(--repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes)
          if [[ $VERSION == *-* ]]; then options+=(--prerelease); fi
          gh release create "$VERSION" "${options[@]}" ./*
