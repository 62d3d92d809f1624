name: llmconform
description: Check that an LLM server speaks OpenAI's or Anthropic's API, and fail on a regression.
branding:
  icon: check-circle
  color: blue

inputs:
  provider:
    description: "[LABEL=]NAME_OR_URL[#MODEL], one a line."
    required: true
  model:
    description: The model, where the provider serves several.
    default: ""
  api-key-env:
    description: The name of the environment variable that holds the key.
    default: ""
  tags:
    description: "Facts to record about the deployment, as KEY=VALUE, one a line."
    default: ""
  baseline:
    description: A run folder. With it, the step also fails on a regression against that run.
    default: ""
  puppet:
    description: >-
      A chat template, a model's folder or a model on the hub. A puppet is built from it into
      `llmconform-puppet`, and is checked in place of a real model.
    default: ""
  serve:
    description: >-
      A shell command that starts the server in the background, once any puppet has been built.
      It is stopped after the check.
    default: ""
  wait:
    description: Seconds to wait for a server that is still starting.
    default: "60"
  arguments:
    description: More arguments for `llmconform check`, quoted as in a shell. Nothing is expanded.
    default: ""
  out:
    description: The run folder to write. It must be new or empty.
    default: llmconform-run
  artifact:
    description: >-
      The name to upload the run folder under. The default gains the job's id, and in a matrix its
      index. Empty uploads nothing.
    default: llmconform-run
  extras:
    description: Extras to install, such as `local`.
    default: ""
  python-version:
    description: The Python that runs llmconform. The job's own Python is left alone.
    default: "3.12"

outputs:
  run:
    description: The run folder, with report.html, summary.json, summary.md and junit.xml.
    value: ${{ steps.check.outputs.run }}
  status:
    description: The exit status of `llmconform check`.
    value: ${{ steps.check.outputs.status }}
  artifact:
    description: The name that the run folder was uploaded under.
    value: ${{ steps.check.outputs.artifact }}

# Inputs reach the scripts through the environment only, so that none but `serve` is read as shell code.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - id: install
      name: Install llmconform
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
        PUPPET: ${{ inputs.puppet }}
      run: |
        # In a container or on a self-hosted runner, this Python cannot find its own library.
        export LD_LIBRARY_PATH="${PYTHON%/*/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        venv="$RUNNER_TEMP/llmconform-venv"
        "$PYTHON" -m venv "$venv"
        [ -z "$PUPPET" ] || EXTRAS="puppet${EXTRAS:+,$EXTRAS}"
        "$venv/bin/pip" install --quiet "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"

    - id: check
      name: Check
      shell: bash
      env:
        PROVIDERS: ${{ inputs.provider }}
        MODEL: ${{ inputs.model }}
        KEY_VARIABLE: ${{ inputs.api-key-env }}
        TAGS: ${{ inputs.tags }}
        BASELINE: ${{ inputs.baseline }}
        PUPPET: ${{ inputs.puppet }}
        SERVE: ${{ inputs.serve }}
        WAIT: ${{ inputs.wait }}
        ARGUMENTS: ${{ inputs.arguments }}
        OUT: ${{ inputs.out }}
        ARTIFACT: ${{ inputs.artifact }}
        PYTHON: ${{ steps.python.outputs.python-path }}
        JOB_INDEX: ${{ strategy.job-index }}
        JOB_TOTAL: ${{ strategy.job-total }}
      run: |
        own_libraries=${LD_LIBRARY_PATH:-}
        export LD_LIBRARY_PATH="${PYTHON%/*/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        if [ "$ARTIFACT" = llmconform-run ]; then  # no two uploads of a workflow may share a name
          ARTIFACT="$ARTIFACT-$GITHUB_JOB"
          [ "${JOB_TOTAL:-1}" -le 1 ] || ARTIFACT="$ARTIFACT-$JOB_INDEX"
        fi
        printf 'artifact=%s\n' "$ARTIFACT" >> "$GITHUB_OUTPUT"

        options=("--out=$OUT" "--junit=$OUT/junit.xml" "--markdown=$OUT/summary.md")
        while read -r provider; do
          options+=(${provider:+"--provider=$provider"})
        done <<< "$PROVIDERS"
        while read -r tag; do
          options+=(${tag:+"--tag=$tag"})
        done <<< "$TAGS"
        options+=(${MODEL:+"--model=$MODEL"} ${KEY_VARIABLE:+"--api-key-env=$KEY_VARIABLE"})
        options+=(${BASELINE:+"--baseline=$BASELINE"} ${WAIT:+"--wait=$WAIT"})

        bin="$RUNNER_TEMP/llmconform-venv/bin"
        more=$("$bin/python" -I -c 'import os, shlex; print(*shlex.split(os.environ["ARGUMENTS"]), sep="\n")')
        while IFS= read -r argument; do
          options+=(${argument:+"$argument"})
        done <<< "$more"

        # The output quotes the server, so the runner must not take any of it for a command. It
        # reads stdout and stderr separately, and only one stream keeps the lines in order.
        token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
        echo "::stop-commands::$token"
        status=0
        if [ -n "$PUPPET" ]; then
          "$bin/llmconform" puppet --out=llmconform-puppet -- "$PUPPET" 2>&1 || status=$?
          options+=(--puppet=llmconform-puppet)
        fi
        if [ -n "$SERVE" ] && [ "$status" = 0 ]; then
          set -m  # gives the server a process group, so that its children stop with it
          LD_LIBRARY_PATH=$own_libraries bash -c "$SERVE" > "$RUNNER_TEMP/llmconform-server.log" 2>&1 &
          trap 'kill -- "-$!" 2> /dev/null || true' EXIT
          set +m
        fi
        [ "$status" != 0 ] || "$bin/llmconform" check "${options[@]}" 2>&1 || status=$?
        if [ -n "$SERVE" ] && [ "$status" = 2 ]; then
          tail -n 40 "$RUNNER_TEMP/llmconform-server.log" 2>&1 || true
        fi
        printf '\n::%s::\n' "$token"
        printf 'run=%s\nstatus=%s\n' "$OUT" "$status" >> "$GITHUB_OUTPUT"
        if [ -f "$OUT/summary.md" ]; then
          cat "$OUT/summary.md" >> "$GITHUB_STEP_SUMMARY"
        fi
        exit "$status"

    - name: Upload the run
      if: ${{ !cancelled() && steps.check.outputs.artifact != '' }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.check.outputs.artifact }}
        path: ${{ inputs.out }}
        if-no-files-found: ignore
