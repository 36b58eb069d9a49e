# Completion for uroce. Commands, options and profiles come from the program itself, so none is listed here.

_uroce_offer() {
  mapfile -t COMPREPLY < <(compgen -W "$1" -- "${COMP_WORDS[COMP_CWORD]}")
}

_uroce_commands_in() {
  sed -n '/^Subcommands:/,/^$/ s/^  \([a-z][a-z-]*\).*/\1/p' <<<"$1"
}

# The placeholder for an option's value; nothing if it takes none.
_uroce_value_of() {
  awk -v option="$2" '$1 == option && index($0, option " " $2) { print $2; exit }' <<<"$1"
}

_uroce_offer_value() {
  case $2 in
    'NAME|FILE' | A,B) _uroce_offer "$("$1" profile list | cut -d ' ' -f 1)" ;;
    IF) _uroce_offer "$(ls /sys/class/net)" ;;
    *'{'*) _uroce_offer "$(tr '{,}' ' ' <<<"${2#*\{}")" ;;
    [a-z]*'|'*) _uroce_offer "${2//|/ }" ;;
  esac
}

_uroce() {
  local command=("$1") help index word value
  COMPREPLY=()
  help=$("$1" --help 2>/dev/null) || return
  for ((index = 1; index < COMP_CWORD; index++)); do
    word=${COMP_WORDS[index]}
    if _uroce_commands_in "$help" | grep -qxFe "$word"; then
      command+=("$word")
      help=$("${command[@]}" --help)
    elif [ "$word" = -- ]; then
      if declare -F _command_offset >/dev/null; then _command_offset $((index + 1)); fi
      return
    fi
  done

  value=$(_uroce_value_of "$help" "${COMP_WORDS[COMP_CWORD - 1]}")
  if [[ ${COMP_WORDS[COMP_CWORD - 1]} == --* && -n $value ]]; then
    _uroce_offer_value "$1" "$value"
  elif [[ ${COMP_WORDS[COMP_CWORD]} == -* ]]; then
    _uroce_offer "$(sed -n '/^Options:/,/^$/ s/^  \(-[a-z],\)\{0,1\}\(--[a-z-]*\).*/\2/p' <<<"$help")"
  else
    _uroce_offer "$(_uroce_commands_in "$help")"
  fi
}

complete -o default -F _uroce uroce
