" :Emberd [OPTIONS] saves the open file and runs it in a sandbox, as in :Emberd --timeout 5
" Copy this to ~/.vim/plugin/, or for Neovim to ~/.config/nvim/plugin/.
command! -nargs=* Emberd update | execute '!emberd run' shellescape(expand('%:p'), 1) <q-args>
